image:
  # -- Where you pushed the image of images/cuda.Dockerfile or images/cpu.Dockerfile.
  repository: kfvision
  # -- Empty: the chart's appVersion, with `variant`.
  tag: ""
  # -- Empty: CUDA 13, for driver 580 or later and a Turing GPU or later. cu12: for driver 525 or later, and GPUs from
  # Maxwell to Hopper. cpu: no GPUs.
  variant: ""
  # -- Such as sha256:1f0e…. It takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # -- Names of Secrets.
  pullSecrets: []

# -- Where runs keep their results, unless they name another: s3://BUCKET/FOLDER, or a folder on one of `claims`.
workspace: ""

s3:
  # -- Empty: AWS.
  endpoint: ""
  region: ""
  # -- auto, path or virtual.
  addressing: auto
  # -- A Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps AWS_SESSION_TOKEN. Empty: the pods' identity.
  existingSecret: ""

# -- PersistentVolumeClaims that every step and worker mounts, each as {name, mountPath}. Use ReadWriteMany.
# An MLflow server's artifact root may lie on one of them.
# With readOnly: true, workers do not write to it, and fsGroup leaves its files alone.
claims: []

# -- The group that gets to write to `claims`, if their driver supports that. The image's user is in it. null: none.
fsGroup: 100

mlflow:
  # -- Your own server, or `databricks`. Credentials go into the Secret, never into this address.
  trackingUri: ""
  # -- A registry that is apart from that server: a second MLflow server, or `databricks-uc`.
  registryUri: ""
  # -- A Secret with MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.
  # For Databricks: DATABRICKS_HOST, and DATABRICKS_TOKEN or DATABRICKS_CLIENT_ID and DATABRICKS_CLIENT_SECRET.
  # With `server`, the last two are its login (12 characters or more). Empty: the Secret kfvision-mlflow is generated.
  existingSecret: ""
  server:
    # -- Run a server with SQLite and artifacts on one volume. It asks for a login, and admits only this namespace.
    enabled: false
    size: 50Gi
    # -- Empty: the cluster's default.
    storageClassName: ""
    # -- Use this claim, and make none.
    existingClaim: ""
    resources:
      requests: {cpu: 100m, memory: 512Mi}

# -- Certificates, in PEM, to trust beside the public ones.
privateCa:
  configMap: ""
  key: ca.crt

proxy:
  http: ""
  https: ""
  # -- Added to localhost, .svc and .cluster.local.
  noProxy: ""

# -- More variables for steps and workers, each with a value, a secretKeyRef or a configMapKeyRef.
env: []

# -- What the cluster calls a GPU.
gpuResource: nvidia.com/gpu

rbac:
  # -- The accounts that KFP runs steps as: standalone, and with several users.
  serviceAccounts: [pipeline-runner, default-editor]

# -- For the accounts that the chart makes (kfvision-worker, kfvision-steps), such as eks.amazonaws.com/role-arn.
serviceAccountAnnotations: {}

steps:
  # -- For every step. The train step only watches its workers. Without a CPU limit, a step works with as many
  # threads as it requests CPUs, and at least four. Beside cpu and memory, KFP can pass on one limit alone.
  # A step caches shards in half of its ephemeral-storage, or in 2 GiB if it has none.
  resources:
    requests: {cpu: 500m, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  podLabels: {}
  podAnnotations: {}
  # -- Under plain Argo only: KFP has no field for it.
  priorityClassName: ""
  # -- How long a step's pod may take to start, before the watchdog fails the run.
  startTimeoutSeconds: 3600
  # -- How long one try of a step may run. The train step gets training.deadlineSeconds more.
  deadlineSeconds: 86400
  # The upload fits the next two to the server by itself. They are for the pipeline in the ConfigMap, and for
  # pipeline.upload=kubernetes.
  # -- Also retry a step that exits with an error, whatever the server's default. It needs KFP 2.18.
  retryAllFailures: false
  # -- auto, true or false. It needs KFP 2.16. auto: if the namespace enforces the "restricted" Pod Security level.
  runAsNonRoot: auto

watchdog:
  # -- One small pod that fails a run whose step cannot start, tells the webhook of each failed run, and deletes
  # the job of a terminated one.
  enabled: true
  resources:
    requests: {cpu: 20m, memory: 192Mi}

prepare:
  # -- New files are split over up to this many pods, with one more for each filesPerPart.
  maxParts: 16
  filesPerPart: 20000
  # -- In place of steps.resources.
  resources: {}

evaluate:
  # -- With any, it has worker.image, and runs where workers do: by worker.nodeSelector and worker.tolerations.
  # auto: one, if the run has GPUs and a new model to score. A number holds for every run.
  gpus: auto
  # -- In place of steps.resources.
  resources: {}

# For the parts of the pipeline kfvision-predict.
predict:
  # -- Files that are new to the model are split over up to this many pods, with one more for each filesPerPart.
  maxParts: 8
  filesPerPart: 20000
  # -- auto, 0 or 1, for each part, which is then placed as evaluate is. auto: one, if the run's gpus_per_part is 1
  # and at least minFilesForGpu files are new. A number holds for every run.
  gpus: auto
  minFilesForGpu: 200
  # -- In place of steps.resources.
  resources: {}

training:
  # -- auto, TrainJob or PyTorchJob. auto prefers a TrainJob.
  kind: auto
  # -- A Kueue LocalQueue.
  queue: ""
  # -- Train with as few pods as this while the others are missing. 0: all must run.
  minNodes: 0
  # -- How long pods may take to run. Time in a queue does not count.
  startTimeoutSeconds: 1200
  # -- How long a job may run, from when it was made or last left its queue.
  deadlineSeconds: 1209600
  # -- The largest faults.grace_s that a TrainJob allows.
  maxGraceSeconds: 600
  # -- auto, volcano, coscheduling or none: what starts a TrainJob's pods all together or not at all.
  # auto: the one whose PodGroup the cluster has, unless `queue` or `minNodes` is set.
  gangScheduler: auto
  # -- Give each job a NetworkPolicy that admits only its own pods.
  networkPolicy: true
  # -- Workers save and stop when their train step has been silent for so long.
  orphanAfterSeconds: 600
  # -- When a PyTorchJob that ended without its train step is deleted.
  ttlSeconds: 3600
  # -- How often the operator may restart pods.
  maxPodRestarts: 100

worker:
  # -- Empty: the image of the train step.
  image: ""
  # -- Empty: kfvision-worker, which has no rights.
  serviceAccountName: ""
  # -- What a pod requests for each of the run's gpus_per_node, and once if that is 0. Without a CPU limit, it works
  # with as many threads and loading processes as it requests CPUs, and at least four for each GPU.
  perGpu: {cpu: "4", memory: 16Gi}
  # -- For each pod, whatever its GPUs. What is set here overrules the requests that follow from perGpu and cacheGb.
  resources: {}
  # -- Added to the limits when GPUs train on several nodes, such as {rdma/hca: 1}.
  rdmaResources: {}
  # -- The size of /dev/shm, through which batches pass. What it holds counts as memory. Empty: the pod's memory.
  shmSize: ""
  # -- GiB of shards that a pod keeps on its disk. It reads the rest from the workspace as it goes. auto: all that the
  # training reads, or 20 if no node has had room for that in half of training.startTimeoutSeconds.
  cacheGb: auto
  # -- GiB for its other files, such as checkpoints on their way. A pod requests both. With a number in cacheGb, its
  # /tmp holds no more.
  scratchGb: 10
  # -- For workers alone, such as NCCL_SOCKET_IFNAME.
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  # -- Such as scheduler-plugins-scheduler. Empty: the default one, or volcano for its gangs.
  schedulerName: ""
  # -- Merged into the workers' pod template. Lists are added to, and the container named `worker` is ours.
  podTemplate: {}

# For the endpoints that `kfvision deploy` and deploy.target=kserve make. A change reaches each at its next deploy.
serving:
  # -- auto, true or false. auto: where KServe is installed. It lets steps create and change InferenceServices.
  enabled: auto
  # -- Standard, or RawDeployment, which is that mode's name before KServe 0.16.
  deploymentMode: Standard
  # -- A Secret with KFVISION_SERVE_TOKEN, which callers must send. Empty: the Secret kfvision-serving is generated.
  existingSecret: ""
  # -- Ask for no token, because something in front of the pods checks callers.
  noToken: false
  # -- Let KServe route to the endpoints from outside the cluster.
  expose: false
  # -- Empty: `image`.
  image: ""
  # -- Between these, KServe's autoscaler goes by the use of CPU.
  minReplicas: 1
  maxReplicas: 1
  # -- For each pod. Unless you set limits, cpu and memory are limited to what is requested. A GPU goes under limits.
  resources:
    requests: {cpu: "2", memory: 3Gi}
  # -- The times of the probes. The first waits for the model to be loaded and checked.
  startupProbe: {periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 600}
  readinessProbe: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
  livenessProbe: {periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
  # -- How long new pods may take to answer, before the deployment fails.
  startTimeoutSeconds: 1200
  # -- A bucket, or a folder on one of `claims`. Each endpoint keeps a share of its inputs in a folder of its name there.
  keep: ""
  # -- More options of `kfvision serve`, such as --keep-share=0.05.
  args: []
  # -- More variables for the server. Of `env`, it gets only the folders in PYTHONPATH, and what `keep` needs.
  env: []
  # -- Merged into each InferenceService's spec.predictor, such as nodeSelector, tolerations or labels.
  predictor: {}

pipeline:
  # -- api, kubernetes (for a KFP with pipelinesStoreKubernetes) or none. auto: api where KFP is installed.
  upload: auto
  host: http://ml-pipeline.kubeflow.svc:8888
  # -- Five fields, in UTC. If set, a recurring run has `parameters`, such as {data: s3://bucket/photos}.
  cron: ""
  parameters: {}
  paused: false

argo:
  # -- Install the WorkflowTemplates, for clusters without KFP.
  enabled: false
  # -- Five fields, in UTC, with Sunday as 0. If set, a CronWorkflow runs with `parameters`, as above.
  cron: ""
  parameters: {}
  paused: false
  # -- How long a Workflow stays after its end. The pods of one that succeeded go after a day.
  ttlSeconds: 604800

gc:
  # -- Five fields, in UTC. If set, a CronJob runs `kfvision gc` on `workspace`.
  cron: ""
  keepDays: 14
