seed_everything: 0
trainer:
  max_epochs: 5
data:
  images: photos
  table: labels.csv
  shards: shards
  image_size: 64
  batch_size: 16
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args: {hflip: 0.5, crop: [0.5, 1.0]}
