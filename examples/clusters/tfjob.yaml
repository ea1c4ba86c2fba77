# The image needs tfga with the extra `cuda`, and tfjob_entry.sh in /opt. The claim `runs` must allow
# ReadWriteMany.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata: {name: tiny-lm}
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {app: tiny-lm}
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: tensorflow
              image: YOUR_IMAGE
              command: [bash, /opt/tfjob_entry.sh]
              args: [--gin_file=configs/tiny_lm.gin, --model_dir=/runs/tiny-lm]
              env: [{name: FAILURE_LOG, value: /runs/tiny-lm-failures}]
              resources:
                requests: {cpu: 8}
                limits: {memory: 32Gi, nvidia.com/gpu: 1}
              volumeMounts: [{name: runs, mountPath: /runs}]
          volumes: [{name: runs, persistentVolumeClaim: {claimName: runs}}]
---
# Workers take commands from anyone who connects, so only they may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: tiny-lm}
spec:
  podSelector: {matchLabels: {app: tiny-lm}}
  ingress: [{from: [{podSelector: {matchLabels: {app: tiny-lm}}}]}]
