"""Run folders on disks and in buckets, and the lock that gives one to a single job."""
