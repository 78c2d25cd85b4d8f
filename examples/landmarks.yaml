seed_everything: 0
trainer:
  max_epochs: 10
data:
  csv: faces/landmarks.csv
  image_size: 64
  batch_size: 16
  occlusion: 0.3
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args:
      hflip: 0.5
      keypoint_pairs: [[0, 1]]  # a mirror image swaps the eyes
      scale: [0.8, 1.2]
      rotate: 15
