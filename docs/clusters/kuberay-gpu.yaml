# One region of GPUs, for `kubectl apply -f kuberay-gpu.yaml` with KubeRay 1.6 or later. It has never been applied.
# YOUR_IMAGE needs Python 3.12 and the libraries in pins.txt, with "jax[cuda12]".
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepwell  # Give it the buckets, through your cloud's workload identity.
---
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
        serviceAccountName: stepwell
        containers:
          - name: head
            image: YOUR_IMAGE
            env:
              - &cache {name: XDG_CACHE_HOME, value: /scratch}
            volumeMounts: &mounts
              - {name: scratch, mountPath: /scratch}
            resources:
              limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 20Gi}
        # A volume of its own, so that Stepwell sees how full it is. Kubernetes would evict a pod that fills
        # its share of the node's disk.
        volumes: &volumes
          - name: scratch
            ephemeral:
              volumeClaimTemplate:
                spec:
                  accessModes: [ReadWriteOnce]
                  resources:
                    requests: {storage: 300Gi}
        securityContext: &security {fsGroup: 100}  # So that the image's user can write to it.
  workerGroupSpecs:
    - groupName: h100
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        # Naming the model here lets the autoscaler start from no node.
        resources: '"{\"accelerator_type:H100\": 1}"'
      template:
        spec:
          serviceAccountName: stepwell
          # When its pod is deleted, Ray drains the node, which is the jobs' notice. Both limits would
          # otherwise be 30 s, and a job has `grace_seconds`, 120, to checkpoint.
          terminationGracePeriodSeconds: 150
          nodeSelector:
            cloud.google.com/gke-accelerator: nvidia-h100-80gb
          containers:
            - name: worker
              image: YOUR_IMAGE
              env:
                - *cache
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "135"}
              volumeMounts: *mounts
              resources:
                limits: {cpu: "96", memory: 800Gi, ephemeral-storage: 20Gi, nvidia.com/gpu: 4}
          volumes: *volumes
          securityContext: *security
