# WikiText-2, whose words are already set apart by spaces. With all its files, give train.txt as data and valid.txt as val.
seed_everything: 0
trainer:
  max_epochs: 2
  gradient_clip_val: 0.25
data:
  data: wikitext-2/valid.txt
  val: 0.1
  sequence_length: 35
  tokenizer: whitespace
  min_freq: 3
  shuffle: false  # continuous order
  batch_size: 20
