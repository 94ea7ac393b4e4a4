# Adds replicas to kserve.yaml's service while requests wait. Processor use is a poor guide, since
# a model that batches is busy at any load.
#
# It needs Prometheus, and this rule in prometheus-adapter. Seconds waited per second are the mean
# number of waiting requests.
#
#   - seriesQuery: 'nv_inference_queue_duration_us{namespace!="",pod!=""}'
#     resources: {template: <<.Resource>>}
#     name: {as: tritonbatch_waiting_requests}
#     metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m])) / 1e6
#
# Under the preemptive scheduler, requests wait in the model and not in Triton's queue. Then use the
# series tritonbatch_wait_seconds_total, and do not divide it.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: models-by-waiting
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: models-predictor
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: tritonbatch_waiting_requests}
        # About half of max_batch_size: with fewer, calls are not full.
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    # A new replica has to load its models, so it is slow to take one away.
    scaleDown: {stabilizationWindowSeconds: 600}
