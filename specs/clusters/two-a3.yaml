# Two A3 nodes. Put in your own addresses; output_root must be storage that they share.
output_root: /shared/runs
cluster:
  hardware: a3
  nodes:
    - {name: npu-01, address: 10.0.0.1}
    - {name: npu-02, address: 10.0.0.2}
