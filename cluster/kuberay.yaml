# EVOKE on Kubernetes, with the KubeRay operator (1.5 or later). Push the image of cluster/Dockerfile, put its name
# and your bucket's here, and write keys.toml as docs/security.md shows. Put the bucket's credentials and region into
# bucket.env, as docs/durability.md names them. Then:
#
#   kubectl create secret generic evoke-bucket --from-env-file=bucket.env
#   kubectl create secret generic evoke-keys --from-file=keys.toml
#   kubectl apply --filename cluster/kuberay.yaml
#
# The GPU nodes need the driver that the Dockerfile names. Another image must have what that one has for the GPU: a C
# compiler, Python.h and, on GKE, LD_LIBRARY_PATH.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: evoke
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"} # the head runs the router and a store, and no engine
    template:
      metadata:
        labels: {app: evoke}
      spec:
        terminationGracePeriodSeconds: 600
        # So that losing a Kubernetes node loses only one copy of a log.
        affinity: &one_pod_per_node
          podAntiAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {app: evoke}}
        containers:
          - name: ray-head
            image: evoke
            # KubeRay runs this, and then `ray start`. A new head pod therefore deploys the service again.
            command:
              - >-
                (until evoke deploy --address auto --model HuggingFaceTB/SmolLM2-1.7B-Instruct
                --object-store s3://replace-this-bucket/evoke
                --keys-file /etc/evoke/keys.toml --store-port 7070 --min-engines 2 --max-engines 8
                --http-address 0.0.0.0:8000 --http-replicas 9; do sleep 5; done &)
            lifecycle:
              preStop: # the cluster ends with its head, so everything is shipped first
                exec: {command: [evoke, deploy, --address, auto, --stop]}
            envFrom: &bucket
              - secretRef: {name: evoke-bucket}
            env:
              - {name: EVOKE_WARM_BYTES, value: 4GiB}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: data, mountPath: /var/lib/evoke/data}
              - {name: models, mountPath: /var/lib/evoke/models}
              - {name: keys, mountPath: /etc/evoke, readOnly: true}
        volumes:
          - &data {name: data, emptyDir: {}} # it goes with its pod: the replicas and the bucket keep the sessions
          - &models {name: models, hostPath: {path: /var/lib/evoke/models, type: DirectoryOrCreate}}
          - {name: keys, secret: {secretName: evoke-keys}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: {app: evoke}
        spec:
          affinity: *one_pod_per_node
          containers:
            - name: ray-worker
              image: evoke
              resources:
                limits: {cpu: "8", memory: 28Gi, nvidia.com/gpu: "1"}
              envFrom: *bucket
              # KubeRay adds its own liveness probes. /ready must not be one: it also fails when other pods are lost.
              readinessProbe:
                httpGet: {path: /ready, port: 8000}
                periodSeconds: 2
                timeoutSeconds: 2
                failureThreshold: 10 # a restart of the router must not take the replicas out of the Service
              volumeMounts:
                - {name: data, mountPath: /var/lib/evoke/data}
                - {name: models, mountPath: /var/lib/evoke/models}
          volumes: [*data, *models]
---
apiVersion: v1
kind: Service
metadata:
  name: evoke-http
spec:
  selector: {app: evoke, ray.io/node-type: worker}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: evoke
spec:
  minAvailable: 2 # of the three pods that always run. KubeRay's pods allow neither maxUnavailable nor a percentage
  selector: {matchLabels: {app: evoke}}
