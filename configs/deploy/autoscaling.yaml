# Adds replicas to kserve.yaml's service while requests wait. Processor use is a poor guide, since
# a model that batches is busy at any load.
#
# It needs Prometheus, and this rule in prometheus-adapter. A request waits in Triton's queue, or
# under the preemptive scheduler in the model's own, so the rule adds up both.
#
#   - seriesQuery: 'nv_inference_pending_request_count{namespace!="",pod!=""}'
#     resources: {template: <<.Resource>>}
#     name: {as: tritonbatch_waiting_requests}
#     metricsQuery: |
#       sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])
#         or avg_over_time(tritonbatch_waiting_rows{<<.LabelMatchers>>}[1m]))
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
