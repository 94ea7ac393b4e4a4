# A model repository under KServe. Change the image, the storage and the resources.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: models
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment
    # autoscaling.yaml sets the number of replicas.
    serving.kserve.io/autoscalerClass: external
    prometheus.io/scrape: "true"
    prometheus.io/port: "8002"
spec:
  predictor:
    minReplicas: 2
    # This is longer than Triton's own limit below, so a stopped replica finishes what it holds.
    terminationGracePeriodSeconds: 75
    containers:
      - name: kserve-container
        # Build it from the Dockerfile beside this file.
        image: registry.example.com/triton-with-batching:26.07
        # With `command`, NVIDIA's entrypoint would be skipped, and that sets up the GPU's driver.
        args:
          - tritonserver
          - --model-repository=/mnt/models
          - --http-port=8080
          - --grpc-port=9000
          - --exit-timeout-secs=60
        env:
          # KServe puts this folder at /mnt/models. Run `tritonbatch plugin` on it first.
          - name: STORAGE_URI
            value: pvc://models/repository
        ports:
          # For gRPC, put this in its place: {name: h2c, containerPort: 9000, protocol: TCP}
          - {name: http1, containerPort: 8080, protocol: TCP}
        # The models may take ten minutes to load.
        startupProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
          periodSeconds: 5
          timeoutSeconds: 10
          failureThreshold: 120
        # A model on a GPU answers a probe only when it gets the GIL, so the timeouts are long.
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
          periodSeconds: 2
          timeoutSeconds: 10
        # Triton says that it is live with a dead CUDA context, or with a model's process dead. From
        # 26.04 on it is then not ready, and `tritonbatch probe` sees a dead process on any release.
        livenessProbe:
          exec:
            command: [sh, -c, "tritonbatch probe && curl -sf 127.0.0.1:8080/v2/health/ready"]
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 3
        lifecycle:
          # Requests still arrive for a moment after a pod is told to stop.
          preStop:
            exec: {command: [sleep, "5"]}
        resources:
          requests: {cpu: "4", memory: 8Gi}
          # Remove the GPU for models with KIND_CPU.
          limits: {cpu: "4", memory: 8Gi, nvidia.com/gpu: "1"}
        volumeMounts:
          - {name: shared-memory, mountPath: /dev/shm}
    volumes:
      # Every batch passes through /dev/shm. `tritonbatch check` estimates the size.
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 1Gi}
