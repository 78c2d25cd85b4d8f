seed_everything: 0
trainer:
  max_epochs: 20
  log_every_n_steps: 5
data:
  annotations: out/shapes/boxes.csv  # `make demo` writes these pictures
  image_size: 96
  batch_size: 8
  val: 0.2
  stratify: true
  train_transforms:
    class_path: lightning_data_kit.Augment
    init_args:
      hflip: 0.5
      scale: [0.8, 1.2]
      translate: 0.1
      brightness: 0.2
      contrast: 0.2
      mosaic: 0.5
      mix_until: -5  # none in the last five epochs
      min_visibility: 0.3
