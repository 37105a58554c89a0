# One region of GPUs, for `kubectl apply -f kuberay-gpu.yaml` with KubeRay 1.6 or later. It has never been applied.
# YOUR_IMAGE needs Python 3.12 and the libraries in pins.txt, with "jax[cuda12]". The service account needs the buckets.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: stepwell
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  authOptions:
    mode: token  # The operator keeps the token in a Secret that is named after the cluster.
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: head
            image: YOUR_IMAGE
            resources:
              limits: {cpu: "8", memory: 32Gi}
  workerGroupSpecs:
    - groupName: h100
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        # Naming the model here lets the autoscaler start from no node.
        resources: '"{\"accelerator_type:H100\": 1}"'
      template:
        spec:
          nodeSelector:
            cloud.google.com/gke-accelerator: nvidia-h100-80gb
          containers:
            - name: worker
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "96", memory: 800Gi, nvidia.com/gpu: 4}
