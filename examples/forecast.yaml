# UCI Bike Sharing, by the hour: the next day's rentals from the last two weeks. The latest fifth of the time is held out.
seed_everything: 0
trainer:
  max_epochs: 5
data:
  data: hour.csv
  time: [dteday, hr]
  target: cnt
  history: 336
  horizon: 24
  known: [workingday, holiday]  # the weather is not known in advance, so it reaches the past alone
  calendar: true
  drop: [instant]
  batch_size: 128
