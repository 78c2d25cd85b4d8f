# SST-2: a sentence, a tab and 0 or 1, with no header.
seed_everything: 0
trainer:
  max_epochs: 3
data:
  data: sst2/train.tsv
  val: sst2/dev.tsv
  test: sst2/test.tsv
  column_names: [sentence, label]
  text: sentence
  target: label
  batch_size: 32
