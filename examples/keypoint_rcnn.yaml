seed_everything: 0
trainer:
  max_epochs: 26
model:
  weights: DEFAULT  # ImageNet's, which torchvision downloads; null trains from scratch
data:
  annotations: coco/annotations/person_keypoints_train2017.json
  targets: [keypoints]
  image_size: 640
  batch_size: 4
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args:
      hflip: 0.5  # left and right keypoints trade places
      scale: [0.75, 1.25]
      rotate: 15
