seed_everything: 0
trainer:
  max_epochs: 10
data:
  shards: shards/
  num_classes: 10
  image_size: 32
  normalize: imagenet
  global_batch_size: 16
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args:
      hflip: 0.5
      crop: [0.5, 1.0]
