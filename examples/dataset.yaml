seed_everything: 0
trainer:
  max_epochs: 5
data:
  data:
    class_path: torchvision.datasets.ImageFolder
    init_args: {root: photos}
  stratify: true
  batch_size: 16
  train_transforms:
    - class_path: torchvision.transforms.RandomResizedCrop
      init_args: {size: 32}
    - class_path: torchvision.transforms.ToTensor
  eval_transforms:
    - class_path: torchvision.transforms.Resize
      init_args: {size: [32, 32]}
    - class_path: torchvision.transforms.ToTensor
