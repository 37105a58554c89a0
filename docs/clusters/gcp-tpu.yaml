# One region of preemptible TPUs, for `ray up gcp-tpu.yaml`. It passes Ray's schema, and has never been launched.
# Run it from the root of the checkout, after filling in the project and making a token in ~/.ray/auth_token.
cluster_name: stepwell-us-east5
max_workers: 10
idle_timeout_minutes: 2

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-east5
  availability_zone: us-east5-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 16}
    node_config:
      machineType: n2-standard-16
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  # Stepwell asks for a slice by its "-head" resource. Naming that here lets the autoscaler start from none.
  v5p-8:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 200, TPU: 4, TPU-v5p-8-head: 1}
    node_config:
      acceleratorType: v5p-8
      runtimeVersion: v2-alpha-tpuv5
      schedulingConfig: {preemptible: true}
  v5p-16:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 200, TPU: 4, TPU-v5p-16-head: 1}
    node_config:
      acceleratorType: v5p-16
      runtimeVersion: v2-alpha-tpuv5
      schedulingConfig: {preemptible: true}

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/pins.txt: pins.txt

# The libraries, at the coordinator's versions. Stepwell's own code arrives with each launch.
setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3-pip
  - PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --user uv
  - ~/.local/bin/uv venv --allow-existing --python 3.12 ~/venv
  - ~/.local/bin/uv pip install --python ~/venv -r ~/pins.txt "jax[tpu]" google-api-python-client
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
