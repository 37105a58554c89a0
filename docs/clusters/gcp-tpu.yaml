# One region of Spot TPUs, for `ray up docs/clusters/gcp-tpu.yaml`, run from the root of the checkout.
# It has never been launched. Replace YOUR_PROJECT, and make a token in ~/.ray/auth_token first.
cluster_name: stepwell-us-east5
# Ray counts each host of a slice as a worker, and stops busy slices that are over a limit. So every
# max_workers is slices x hosts, and this one is their sum. In stepwell.toml, count slices:
#   accelerators = { v5p-8 = 8, v5p-16 = 3, v5p-32 = 1 }
max_workers: 22
idle_timeout_minutes: 2

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-east5
  availability_zone: us-east5-a

auth:
  ssh_user: ubuntu

head_node_type: head
# The autoscaler starts a node only for resources that its type declares, memory included.
available_node_types:
  head:
    resources: {CPU: 4}
    node_config: &machine
      machineType: n2-standard-8
      serviceAccounts:
        - email: &account ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com  # `ray up` makes it.
          scopes: &scopes [https://www.googleapis.com/auth/cloud-platform]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 500
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  cpu:  # For downloads, tokenizing and exports.
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, memory: 48000000000}
    node_config:
      <<: *machine
      machineType: n2-standard-16
  # Stepwell asks for a slice by its "-head" resource. Naming that here lets the autoscaler start from none.
  v5p-8:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 200, memory: 300000000000, TPU: 4, TPU-v5p-8-head: 1}
    node_config: &tpu
      acceleratorType: v5p-8
      runtimeVersion: v2-alpha-tpuv5
      schedulingConfig: {spot: true}  # `preemptible` would end after 24 hours.
      serviceAccount: {email: *account, scope: *scopes}
  v5p-16:
    min_workers: 0
    max_workers: 6
    resources: {CPU: 200, memory: 300000000000, TPU: 4, TPU-v5p-16-head: 1}
    node_config:
      <<: *tpu
      acceleratorType: v5p-16
  v5p-32:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 200, memory: 300000000000, TPU: 4, TPU-v5p-32-head: 1}
    node_config:
      <<: *tpu
      acceleratorType: v5p-32

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/pins.txt: pins.txt
  ~/delete_preempted_tpus.py: docs/clusters/delete_preempted_tpus.py

# The libraries, at the coordinator's versions. Stepwell's own code arrives with each launch. Ray refuses a
# node whose Python differs from the head's even in its patch level, so none uses its image's own.
setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-pip
  - PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --user uv
  - ~/.local/bin/uv venv --allow-existing --managed-python --python 3.12.11 ~/venv
  - ~/.local/bin/uv pip install --no-cache --python ~/venv -r ~/pins.txt "jax[tpu]" google-api-python-client
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc

# This replaces Ray's default, a `pip install` that Ubuntu 24.04 refuses.
head_setup_commands:
  - >-
    systemctl is-active --quiet delete-preempted-tpus ||
    sudo systemd-run --collect --unit=delete-preempted-tpus --uid=$USER -p Restart=always -p RestartSec=60
    ~/venv/bin/python ~/delete_preempted_tpus.py ~/ray_bootstrap_config.yaml

# A preempted VM is shut down, and systemd would then signal every process at once. As a service with
# KillMode=mixed, only `ray start --block` gets the SIGTERM. It drains the node, which is the jobs' notice.
worker_start_ray_commands:
  - sudo systemctl stop ray-worker 2>/dev/null || true
  - >-
    (umask 077; export -p > ~/ray-worker.env) &&
    sudo systemd-run --collect --unit=ray-worker --uid=$USER
    -p KillMode=mixed -p TimeoutStopSec=130 -p After=network-online.target
    -p LimitNOFILE=65536 -p LimitMEMLOCK=infinity -p TasksMax=infinity -p OOMPolicy=continue
    /bin/bash -c "source ~/ray-worker.env; RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=120
    exec ray start --block --address=$RAY_HEAD_IP:6379 --object-manager-port=8076"
