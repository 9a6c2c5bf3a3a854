# On each of two machines with eight GPUs, with the ranks 0 and 1 and the first machine's address:
#
#   accelerate launch --config_file examples/launch/several_machines.yaml --machine_rank RANK \
#       --main_process_ip ADDRESS examples/run_clm.py --model_name_or_path NAME --train_file FILE --output_dir out --fsdp
#
# Without `--fsdp` it trains under DDP. The file is the same for both, since `CBTrainer` does the sharding itself.
# Resuming needs `--output_dir` on a disk that all the machines share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
