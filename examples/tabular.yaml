# Kaggle's Titanic. Names, tickets and ids are left out, and missing ages are filled, without being asked.
seed_everything: 0
trainer:
  max_epochs: 15
  log_every_n_steps: 10
data:
  data: titanic-train.csv
  target: Survived
  stratify: true
  batch_size: 64
