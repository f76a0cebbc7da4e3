# Every GPU holds the whole model. Override the count with `--num_processes N` before the script's name.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # left to the recipe, which picks one for the GPU
use_cpu: false
