# The engines' pods carry the label app: vllm. Before applying this:
#   kubectl create secret generic warmlane --from-literal=admin-token="$(openssl rand -hex 24)"
apiVersion: v1
kind: Service
metadata:
  name: vllm-pods
spec:
  clusterIP: None
  selector: {app: vllm}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmlane
spec:
  replicas: 1
  selector:
    matchLabels: {app: warmlane}
  template:
    metadata:
      labels: {app: warmlane}
    spec:
      terminationGracePeriodSeconds: 600
      securityContext: {runAsNonRoot: true}
      containers:
        - name: warmlane
          image: warmlane # as built from the Containerfile and pushed to your registry
          args:
            - serve
            - --worker=dns+http://vllm-pods:8000
            - --admin-listen=0.0.0.0:8081
            - --shutdown-delay=10s
            - --log-format=json
          env:
            - name: WARMLANE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: warmlane, key: admin-token}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /health, port: http}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: warmlane
spec:
  selector: {app: warmlane}
  ports: [{name: http, port: 80, targetPort: http}]
