# EVOKE on your own hosts. Set the addresses, the user and the key, then from the checkout's root:
#
#   ray up cluster/cluster.yaml
#
# Each host needs sshd, rsync, Python 3.11 or later with venv and headers, and a C++ compiler. docs/cluster.md says more.
cluster_name: evoke

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/evoke/checkout: .
rsync_exclude: [.git, .venv, .venv-sglang, .venv-vllm, "*.so"]
rsync_filter: [.gitignore]

setup_commands:
  - ~/evoke/checkout/cluster/install.sh ~/evoke/venv
  # Ray runs its own commands, such as `ray stop`, in an interactive shell.
  - grep -qs evoke/venv ~/.bashrc || echo '. ~/evoke/venv/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  # Ray's newer autoscaler starts only some of a fixed list of hosts.
  - >-
    . ~/evoke/venv/bin/activate && RAY_enable_autoscaler_v2=0 ~/evoke/checkout/cluster/start.sh
    --head --port=6379 --ray-client-server-port=10001 --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # The data folder is on every host, and outlasts `ray down`.
  - >-
    ~/evoke/venv/bin/evoke deploy --address auto
    --model HuggingFaceTB/SmolLM2-360M-Instruct --data-dir '~/evoke/data'

worker_start_ray_commands:
  - . ~/evoke/venv/bin/activate && ~/evoke/checkout/cluster/start.sh --address=$RAY_HEAD_IP:6379
