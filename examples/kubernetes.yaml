# GPU workers that scale on queue depth. These manifests have not been applied to a cluster.
#
# They assume NVIDIA's device plugin and container runtime, an image like the repository's Dockerfile, and a
# Secret named `shop` that holds CELERY_BROKER_URL and CELERY_RESULT_BACKEND.
#
# The ledger volume is needed only where pods share a GPU. The `baseline` and `restricted` Pod Security levels
# forbid it, so with one pod for each GPU, leave out that volume, the init container and CELERY_GPU_LEDGER_DIR.
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop-gpu}
spec:
  selector:
    matchLabels: {app: shop-gpu}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # an extra pod may find no free GPU
  template:
    metadata:
      labels: {app: shop-gpu}
    spec:
      terminationGracePeriodSeconds: 600  # longer than your longest task
      securityContext: {runAsUser: 1000, runAsGroup: 1000}
      initContainers:
        - name: ledger  # a new hostPath belongs to root
          image: registry.example.com/shop:1
          command: [install, -d, -m, "2770", -g, "1000", /ledger]
          securityContext: {runAsUser: 0}
          volumeMounts: [{name: ledger, mountPath: /ledger}]
      containers:
        - name: worker
          image: registry.example.com/shop:1
          command: [celery, -A, shop, worker, -Q, "realtime,interactive,batch", --concurrency=1, --loglevel=INFO]
          envFrom: [{secretRef: {name: shop}}]
          env: [{name: CELERY_GPU_LEDGER_DIR, value: /ledger}]
          resources:
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          volumeMounts: [{name: ledger, mountPath: /ledger}, {name: shm, mountPath: /dev/shm}]
      volumes:
        - name: shm  # in place of the usual 64 MB; what is used counts against the memory limit
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: ledger
          hostPath: {path: /var/lib/celery-gpu/ledger, type: DirectoryOrCreate}
---
# This needs KEDA, and a Prometheus that scrapes one Flower. KEDA's own Redis and RabbitMQ triggers won't do:
# each watches one queue, but a lane has a queue for each model.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: shop-gpu}
spec:
  scaleTargetRef: {name: shop-gpu}
  minReplicaCount: 1  # depth leaves out running tasks, so scaling to zero could stop a busy worker
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 900}  # a new pod has to load its models again
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(max by (lane) (celery_gpu_lane_depth))
        threshold: "200"  # the tasks that one worker finishes in the time that a pod takes to start
