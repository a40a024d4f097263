# Two servers behind one address. Set `image`, then: kubectl apply -f deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plimsoll
spec:
  replicas: 2
  selector:
    matchLabels: { app: plimsoll }
  template:
    metadata:
      labels: { app: plimsoll }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      # The pause below, and the 25 s that requests have to finish.
      terminationGracePeriodSeconds: 35
      # The Service below would otherwise set variables that begin with PLIMSOLL_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: plimsoll
          image: YOUR_REGISTRY/plimsoll:cpu
          args: [serve]
          env:
            - { name: HF_MODEL_ID, value: google/flan-t5-small }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: hugging-face, key: token, optional: true }
          ports:
            - { name: http, containerPort: 8080 }
          # The server plans for these limits; `plimsoll plan --memory 1Gi` shows how. For a GPU,
          # use the cuda image and add `nvidia.com/gpu: 1`.
          resources:
            limits: { cpu: 2, memory: 1Gi }
          # /ping says 200 once the model has answered, and 503 while a lost engine is replaced.
          startupProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # The server replaces its own engine, and exits if it cannot, so this one is patient.
          livenessProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 10
            timeoutSeconds: 2
            failureThreshold: 60
          # The Service takes a moment to stop sending requests.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: downloads, mountPath: /tmp }
      volumes:
        - { name: downloads, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: plimsoll
spec:
  selector: { app: plimsoll }
  ports:
    - { name: http, port: 80, targetPort: http }
