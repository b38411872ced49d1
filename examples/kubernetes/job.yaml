# kubectl apply -f examples/kubernetes/job.yaml
#
# Runs `farspan train` on two pods with one GPU each. It needs the image from the Dockerfile here,
# and a ReadWriteMany claim named "farspan" that holds chats.jsonl. When a pod is evicted, every
# rank saves and exits, and the job's new pods go on from there.
#
# This has been checked against Kubernetes' schemas, but has not run on a cluster.
apiVersion: v1
kind: Service
metadata:
  name: farspan
spec:
  clusterIP: None # gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: farspan
---
apiVersion: batch/v1
kind: Job
metadata:
  name: farspan
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20 # an interruption fails every pod once
  template:
    spec:
      subdomain: farspan
      restartPolicy: Never
      terminationGracePeriodSeconds: 300 # for one step and one save
      containers:
        - name: rank
          image: farspan
          imagePullPolicy: IfNotPresent
          args:
            - train
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            - --data=/shared/chats.jsonl
            - --out=/shared/out
            - --epochs=3
            - --zero=3
            - --wire=8bit
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - { name: WORLD_SIZE, value: "2" }
            - { name: LOCAL_RANK, value: "0" }
            - { name: LOCAL_WORLD_SIZE, value: "1" }
            - { name: MASTER_ADDR, value: farspan-0.farspan }
            - { name: MASTER_PORT, value: "29500" }
            - { name: HF_HOME, value: /shared/huggingface }
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - { name: shared, mountPath: /shared }
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: farspan
