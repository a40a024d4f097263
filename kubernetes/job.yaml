# Four pods answer a quarter of the records each, and one that is replaced resumes its share.
# Set `image` and the bucket, and give the service account access to it. When all are done:
#   plimsoll batch merge --output s3://YOUR_BUCKET/answers.jsonl 's3://YOUR_BUCKET/part-{shard}.jsonl'
apiVersion: batch/v1
kind: Job
metadata:
  name: plimsoll-batch
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  podFailurePolicy:
    rules:
      # Wrong usage, or a model that does not fit: another attempt would end the same way.
      - action: FailJob
        onExitCodes: { operator: In, values: [2, 3] }
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: default
      enableServiceLinks: false
      # Otherwise the shell is process 1, which ignores SIGTERM.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: plimsoll
          image: YOUR_REGISTRY/plimsoll:cpu
          # Exit code 4 means that the shard is complete, with errors in place of some answers.
          command: [sh, -c, 'plimsoll batch "$@" || { code=$?; [ $code = 4 ] || exit $code; }', sh]
          args:
            - --model=google/flan-t5-small
            - --input=s3://YOUR_BUCKET/prompts.jsonl
            - --output=s3://YOUR_BUCKET/part-{shard}.jsonl
            # The same as `completions`.
            - --shards=4
          resources:
            limits: { cpu: 2, memory: 1Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: downloads, mountPath: /tmp }
      volumes:
        - { name: downloads, emptyDir: {} }
