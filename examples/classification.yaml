seed_everything: 0
trainer:
  max_epochs: 10
model:
  name: resnet18.a1_in1k
  pretrained: true
data:
  data: flowers/
  stratify: true
  image_size: 224
  crop_pct: 0.875
  normalize: imagenet
  global_batch_size: 32
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args:
      crop: [0.3, 1.0]
      aspect: [0.75, 1.333]
      hflip: 0.5
      mixup: 0.25
      cutmix: 0.25
