# SNLI: JSON Lines with a premise and a hypothesis. Pairs on which the annotators did not agree are left out.
seed_everything: 0
trainer:
  max_epochs: 3
data:
  data: snli.jsonl
  val: null  # or snli_1.0_dev.jsonl
  text: [sentence1, sentence2]
  target: gold_label
  classes: [entailment, neutral, contradiction]
  max_length: 64
  batch_size: 128
