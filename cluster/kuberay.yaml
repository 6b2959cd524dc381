# EVOKE on Kubernetes, with the KubeRay operator (1.5 or later). Push the image of cluster/Dockerfile, put its name
# here, and write keys.toml as docs/security.md shows. Then:
#
#   kubectl create secret generic evoke-keys --from-file=keys.toml
#   kubectl apply --filename cluster/kuberay.yaml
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
        # Each Kubernetes node has one data folder, and so at most one pod.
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
                --keys-file /etc/evoke/keys.toml --store-port 7070 --min-engines 2 --max-engines 8
                --http-address 0.0.0.0:8000 --http-replicas 9; do sleep 5; done &)
            env:
              - {name: EVOKE_WARM_BYTES, value: 4GiB}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: data, mountPath: /var/lib/evoke}
              - {name: keys, mountPath: /etc/evoke, readOnly: true}
        volumes:
          - &data {name: data, hostPath: {path: /var/lib/evoke, type: DirectoryOrCreate}}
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
              readinessProbe:
                httpGet: {path: /health, port: 8000}
                periodSeconds: 2
                failureThreshold: 10 # a restart of the router must not take the replicas out of the Service
              volumeMounts:
                - {name: data, mountPath: /var/lib/evoke}
          volumes: [*data]
---
apiVersion: v1
kind: Service
metadata:
  name: evoke-http
spec:
  selector: {app: evoke, ray.io/node-type: worker}
  ports:
    - {name: http, port: 8000}
