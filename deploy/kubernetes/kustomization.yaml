# It needs a Secret named tunery, with database-url, redis-url and admin-token: see docs/how-to/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tunery
resources:
  - namespace.yaml
  - api.yaml
  - worker-cpu.yaml
  - worker-gpu.yaml
  - network-policy.yaml
# No images are published. Build them from deploy/Dockerfile, and name your registry here.
images:
  - {name: tunery-api, newName: registry.example/tunery-api, newTag: 0.2.0}
  - {name: tunery-worker, newName: registry.example/tunery-worker, newTag: 0.2.0}
