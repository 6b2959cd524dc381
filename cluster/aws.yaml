# EVOKE on three GPU instances at AWS. Create a bucket in the same region, and put its name below. With boto3
# installed and credentials set, from the checkout's root:
#
#   aws cloudformation deploy --stack-name evoke --template-file cluster/aws-role.yaml --capabilities CAPABILITY_NAMED_IAM \
#     --parameter-overrides Bucket=replace-this-bucket
#   ray up cluster/aws.yaml
#
# `ray down` stops the instances and keeps their disks. If they are terminated or replaced, as after a change of
# node_config, the new ones open every session from the bucket. Run `evoke deploy --stop` first, to ship all the KV.
cluster_name: evoke
max_workers: 2

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu

available_node_types:
  worker:
    # To follow the load, raise max_workers here and above, and give `evoke deploy` --min-engines.
    min_workers: 2
    max_workers: 2
    resources: {}
    node_config: &gpu_node
      InstanceType: g6.2xlarge
      # Ubuntu 24.04 with NVIDIA's driver, Python 3.12 and a compiler.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
      IamInstanceProfile: {Name: evoke-worker}
  head:
    resources: {}
    node_config:
      <<: *gpu_node
      IamInstanceProfile: {Name: evoke-head}
head_node_type: head

file_mounts:
  ~/evoke/checkout: .
rsync_exclude: [.git, .venv, .venv-sglang, .venv-vllm, "*.so"]
rsync_filter: [.gitignore]

setup_commands:
  # Triton compiles a launcher when an engine starts, and needs Python.h for it.
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv python3-dev g++
  - ~/evoke/checkout/cluster/install.sh ~/evoke/venv
  - grep -qs evoke/venv ~/.bashrc || echo '. ~/evoke/venv/bin/activate' >> ~/.bashrc
head_setup_commands:
  - ~/evoke/venv/bin/pip install boto3

head_start_ray_commands:
  - >-
    . ~/evoke/venv/bin/activate && AWS_REGION=us-west-2 ~/evoke/checkout/cluster/start.sh
    --head --port=6379 --ray-client-server-port=10001 --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - >-
    ~/evoke/venv/bin/evoke deploy --address auto
    --model HuggingFaceTB/SmolLM2-1.7B-Instruct --data-dir '~/evoke/data' --object-store s3://replace-this-bucket/evoke

worker_start_ray_commands:
  - . ~/evoke/venv/bin/activate && AWS_REGION=us-west-2 ~/evoke/checkout/cluster/start.sh --address=$RAY_HEAD_IP:6379
