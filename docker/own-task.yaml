# Add this to compose.yaml to train your own task. PROJECT holds config.toml, the task's code and its data.
x-project: &project
  type: bind
  source: ${PROJECT:?set PROJECT to the absolute path of the folder that holds config.toml}
  target: /project
  read_only: true

x-environment: &environment
  RUN: ${RUN:-own-${WORKERS:-8}}

x-worker: &worker
  volumes: [*project]
  environment:
    <<: *environment
    ATTACKERS: ${ATTACKERS:-0}

services:
  coordinator:
    volumes: [*project]
    environment: *environment
  worker-1: *worker
  worker-2: *worker
  worker-3: *worker
  worker-4: *worker
  worker-5: *worker
  worker-6: *worker
  worker-7: *worker
  worker-8: *worker
