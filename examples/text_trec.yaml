# TREC: lines such as "LOC:city What is the capital of Peru ?". The part before the colon is one of six classes.
seed_everything: 0
trainer:
  max_epochs: 4
data:
  data: TREC.train
  val: 0.1
  test: TREC.test
  encoding: latin-1
  line_pattern: '(?P<label>\w+):\w+ (?P<question>.*)'
  text: question
  target: label
  stratify: true
  min_freq: 2
  max_tokens: 400
