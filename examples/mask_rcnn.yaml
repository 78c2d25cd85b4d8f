seed_everything: 0
trainer:
  max_epochs: 26
model:
  weights: DEFAULT  # ImageNet's, which torchvision downloads; null trains from scratch
data:
  annotations: coco/annotations/instances_train2017.json
  targets: [masks]
  image_size: 640
  batch_size: 4
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args:
      hflip: 0.5
      scale: [0.5, 1.5]
      translate: 0.1
      copy_paste: 0.5
