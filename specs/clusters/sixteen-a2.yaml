# Sixteen A2 nodes that Slurm allocates. output_root must be storage that they share.
output_root: /shared/runs
cluster:
  hardware: a2
  slurm: {nodes: 16}
