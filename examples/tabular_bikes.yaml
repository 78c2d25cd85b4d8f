# UCI Bike Sharing, by the hour. The latest fifth of the days is held out.
seed_everything: 0
trainer:
  max_epochs: 15
data:
  data: hour.csv
  target: cnt
  scale_target: true
  order_by: dteday
  categorical: [season, hr, weekday, weathersit]
  drop: [instant, dteday, casual, registered]  # the last two add up to the target
  batch_size: 128
