# kubectl apply -k ops/kubernetes. First build the images and make the secret, as docs/scaling.md says.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources: [common.yaml, redis.yaml, gateway.yaml, aggregator.yaml, controller.yaml, graph-worker.yaml, worker.yaml, keda.yaml]
images:
  - {name: headrace, newName: registry.example/headrace, newTag: 0.2.0}
  - {name: headrace-worker, newName: registry.example/headrace-worker, newTag: 0.2.0}
