"""Lets Accelerate and Fabric, which take only DataLoaders, run a loader without sharding it again."""
