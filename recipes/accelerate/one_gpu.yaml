# accelerate launch --quiet --config_file recipes/accelerate/one_gpu.yaml recipes/pretrain.py ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"  # left to the recipe, which picks one for the GPU
use_cpu: false
