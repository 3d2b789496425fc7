"""What a sidecar does in each kind of pod, one file each behind `base.Role`."""
