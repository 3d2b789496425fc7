"""What holds the ranks of one engine together, one file each behind `base.Runtime`."""
