# Four ranks in one pod train for about ten minutes, and rank 2 turns slow after 100 steps.
# The image has nothing of ticktrace: `ticktrace inject examples/job.yaml` adds that.
apiVersion: batch/v1
kind: Job
metadata:
  name: example
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: python:3.12-slim
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          command: [python, -c]
          args:
            - |
              import multiprocessing, time
              import ticktrace

              def train(rank):
                  ticktrace.init(rank=rank, world_size=4)
                  for step in ticktrace.steps(range(6000)):
                      with ticktrace.span("forward"):
                          time.sleep(0.02)
                      with ticktrace.span("backward"):
                          time.sleep(0.08 if rank == 2 and step >= 100 else 0.04)
                      with ticktrace.collective("all_reduce"):
                          barrier.wait()

              forks = multiprocessing.get_context("fork")
              barrier = forks.Barrier(4)
              for rank in range(4):
                  forks.Process(target=train, args=(rank,)).start()
