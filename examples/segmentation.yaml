seed_everything: 0
trainer:
  max_epochs: 30
data:
  shards: shards/  # or s3://bucket/train-{000000..000099}.tar
  image_size: [96, 128]
  normalize: imagenet
  global_batch_size: 4
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args:
      hflip: 0.5
      crop: [0.6, 1.0]
      brightness: 0.2
