# Written by `make schemas`.
info: {title: MegaFlow, version: '1', description: 'Every step of every rollout, as CloudEvents in JSON. Clients may write what MegaFlow receives. With a bus URL that ends in /PREFIX, each topic''s name
    starts with PREFIX and a dot.'}
asyncapi: 3.0.0
defaultContentType: application/json
servers:
  development: {host: '127.0.0.1:9092', pathname: '', protocol: kafka, protocolVersion: auto}
channels:
  requests:
    address: requests.{queue}
    description: A queue, whose requests start in their order.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      rollout.requested:
        summary: Starts a rollout. Its id follows from `run`, `group`, the task's name, `sample` and `retry`.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/rollout.requested}
        bindings:
          kafka:
            key: {type: string, description: 'The run''s name, if commands are to resume that run.'}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: -1
    parameters:
      queue: {default: default}
  slots:
    address: slots
    description: The scheduler's ledger.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      slot.taken:
        summary: The scheduler lets the request at `offset` of a queue start. The first of each `number` counts.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/slot.taken}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      slot.freed:
        summary: The rollout has ended, and no longer counts towards its queue's limit.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/slot.freed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      requests.skipped:
        summary: 'The queue''s head passed requests that need no slot: junk, repeats, and cancelled or paused ones.'
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/requests.skipped}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      requests.lost:
        summary: The broker deleted requests of this queue that had not started. They get no result unless they are sent again.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/requests.lost}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      env.requested:
        summary: The rollout waits for a host with room for this sandbox.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/env.requested}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      env.placed:
        summary: The scheduler chose the sandbox's host. It is written to `slots`, and once read back, to `rollouts`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/env.placed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      cancel.requested:
        summary: Cancels what runs and what is queued, of either a run or a rollout. Later requests are not affected.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/cancel.requested}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      cancel.accepted:
        summary: The scheduler fixes which requests a cancellation reaches.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/cancel.accepted}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      sweep.finished:
        summary: Every waiting request that a cancellation or a resumption concerns has been seen to.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sweep.finished}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      run.paused:
        summary: The run starts no more rollouts, and other runs pass it.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/run.paused}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      run.resumed:
        summary: Ends a pause. The run's waiting requests go to the back of their queue.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/run.resumed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      quota.set:
        summary: It replaces the queue's quota. With no queue, its concurrency is that of all queues together.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/quota.set}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.retired:
        summary: Nothing more is placed on the instance that is its subject. It counts only if that is empty, or if forced.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/instance.retired}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.forgotten:
        summary: The instance that is its subject no longer exists, and its host is no longer heard.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/instance.forgotten}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: -1
  rollouts:
    address: rollouts
    description: Each step of each rollout. It also holds repeats and late answers, which do not count.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      rollout.admitted:
        summary: The scheduler gave the request a slot, so the rollout starts.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/rollout.admitted}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      env.placed:
        summary: The scheduler chose the sandbox's host. It is written to `slots`, and once read back, to `rollouts`.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/env.placed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      env.ready:
        summary: The host has opened the sandbox, which took it `seconds`.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/env.ready}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      env.lost:
        summary: The sandbox is gone, or never opened. Whatever its host says of it later is ignored.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/env.lost}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      model.requested:
        summary: The agent worker, or the host of a program, wants the model's reply for a step.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/model.requested}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      model.responded:
        summary: The model's reply. Of several for one attempt and step, the first counts.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/model.responded}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      model.failed:
        summary: The model gave no reply, and will not be asked for this one again.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/model.failed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      action.requested:
        summary: The agent wants a command run in its sandbox.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/action.requested}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      action.executed:
        summary: The host ran the command. A rebuilt sandbox reports it again, under its own number.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/action.executed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      program.exited:
        summary: The agent that ran as a program in the sandbox has ended.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/program.exited}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      stage.started:
        summary: The host has made the sandbox ready for a further stage of the task.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/stage.started}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      work.collected:
        summary: The host has taken the agent's patch, artifacts or image from the sandbox.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/work.collected}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      verifier.finished:
        summary: The host ran the task's tests. The rollout's own reward is in `rollout.graded`.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/verifier.finished}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      checkpoint.stored:
        summary: What the sandbox held after each of these units is in the blob store. Only the first can have changed it.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/checkpoint.stored}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      checkpoint.skipped:
        summary: These units have no checkpoint. A rebuild replays them, unless a later one has.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/checkpoint.skipped}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      rollout.graded:
        summary: An ending with a reward. Of a rollout's endings, the first counts.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/rollout.graded}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      rollout.failed:
        summary: An ending by a fault that is not the agent's, so with no reward.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/rollout.failed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      rollout.cancelled:
        summary: An ending that a `cancel.requested` asked for.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/rollout.cancelled}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      rollout.closed:
        summary: Its result is out and its slot is free, so workers may forget it.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/rollout.closed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
    bindings:
      kafka:
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: -1
  hosts:
    address: hosts
    description: Commands to sandbox hosts, which answer on `rollouts`.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      sandbox.open:
        summary: Answered by `env.ready`, or as every command may be, by `env.lost`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.open}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      sandbox.execute:
        summary: Answered by `action.executed`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.execute}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      sandbox.launch:
        summary: Answered, as `sandbox.respond` is, by the program's next call or by its exit.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.launch}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      sandbox.respond:
        summary: Hands a program the model's reply.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.respond}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      sandbox.advance:
        summary: Answered by `stage.started`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.advance}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      sandbox.collect:
        summary: Answered by `work.collected`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.collect}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      sandbox.grade:
        summary: Answered by `verifier.finished`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.grade}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      sandbox.close:
        summary: Removes the sandbox. It has no answer.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/sandbox.close}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      host.prefetch:
        summary: Get the images of a task that is soon to start.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/host.prefetch}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      host.warm:
        summary: Open a sandbox for the rollout that is its subject, which is soon to start. A host may ignore it.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/host.warm}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
      host.drain:
        summary: Take no more sandboxes, and give up those that are still open after `seconds`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/host.drain}
        bindings:
          kafka:
            key: {type: string, description: The host's id.}
    bindings:
      kafka:
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: -1
  results:
    address: results
    description: The final word on each rollout.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      trajectory.stored:
        summary: 'A rollout''s result, whatever its status. Keep the first of each subject: any later one says the same.'
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/trajectory.stored}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
    bindings:
      kafka:
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: -1
  control:
    address: control
    description: Each model's weights and rate limits.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      weights.updated:
        summary: Asks the gateways to serve a checkpoint. Answered by `weights.live` or `weights.failed`.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/weights.updated}
        bindings:
          kafka:
            key: {type: string, description: 'TYPE/MODEL, or TYPE/MODEL/REPLICA.'}
      weights.loaded:
        summary: One replica has these weights.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/weights.loaded}
        bindings:
          kafka:
            key: {type: string, description: 'TYPE/MODEL, or TYPE/MODEL/REPLICA.'}
      weights.live:
        summary: Every replica that serves has these weights. It also answers lower updates that had no answer.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/weights.live}
        bindings:
          kafka:
            key: {type: string, description: 'TYPE/MODEL, or TYPE/MODEL/REPLICA.'}
      weights.failed:
        summary: The `weights.updated` at the offset `update` was refused.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/weights.failed}
        bindings:
          kafka:
            key: {type: string, description: 'TYPE/MODEL, or TYPE/MODEL/REPLICA.'}
      weights.revoked:
        summary: A gateway takes over a load that was not finished. A replica whose label names that load may not serve.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/weights.revoked}
        bindings:
          kafka:
            key: {type: string, description: 'TYPE/MODEL, or TYPE/MODEL/REPLICA.'}
      rate.set:
        summary: For the model that is its subject, in place of the limits in the gateways' settings.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/rate.set}
        bindings:
          kafka:
            key: {type: string, description: 'TYPE/MODEL, or TYPE/MODEL/REPLICA.'}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [compact]
          retention.ms: -1
  instances:
    address: instances
    description: The fleet's launches, the cloud's word on its instances, and their bills.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      launch.ordered:
        summary: The fleet is about to ask the cloud for instances.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/launch.ordered}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      launch.answered:
        summary: The outcome of the order whose token is its subject. Fewer instances than were ordered means no more stock.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/launch.answered}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      leases.extended:
        summary: The cloud will not destroy these instances by itself before `release_at`.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/leases.extended}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.adopted:
        summary: The instance that is its subject has the deployment's label, though no answered order names it.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/instance.adopted}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.joined:
        summary: The host of the instance that is its subject has been heard, and works.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/instance.joined}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.failed:
        summary: The instance that is its subject has no working host, and will be destroyed.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/instance.failed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.changed:
        summary: The cloud's word on the instance that is its subject, which may be late, repeated or another deployment's.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/instance.changed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.warned:
        summary: The cloud will take back the spot instance that is its subject.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/instance.warned}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      instance.billed:
        summary: The instance that is its subject is gone. Of several for one instance, the first counts.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/instance.billed}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: -1
  rates:
    address: rates
    description: How gateways share a model's rate limits.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      rate.booked:
        summary: A gateway takes a call's share of its model's rate limits.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/rate.booked}
        bindings:
          kafka:
            key: {type: string, description: 'MODEL, or after a `rate.set`, MODEL/ITS_OFFSET.'}
      rate.settled:
        summary: Corrects a booking by the tokens that its call really used.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/rate.settled}
        bindings:
          kafka:
            key: {type: string, description: 'MODEL, or after a `rate.set`, MODEL/ITS_OFFSET.'}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: 3600000
  calls:
    address: calls
    description: Model calls that belong to no rollout.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      call.answered:
        summary: A call to a gateway that belongs to no rollout.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/call.answered}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: 604800000
  heartbeats:
    address: heartbeats
    description: Which workers are up, and what room hosts have.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      worker.heartbeat:
        summary: The worker that is its subject is alive, or has just stopped.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/worker.heartbeat}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      host.stocked:
        summary: What the host that is its subject can start without a download.
        tags:
        - {$ref: '#/components/tags/internal'}
        payload: {$ref: ./events.schema.json#/definitions/host.stocked}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: 600000
  dead-letters:
    address: dead-letters
    description: What could not be read or handled.
    servers:
    - {$ref: '#/servers/development'}
    messages:
      message.rejected:
        summary: 'A message that a worker could not read or handle: its place, the reason and its start.'
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/message.rejected}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
      message.resent:
        summary: The dead letter whose id is its subject was sent to its topic again.
        tags:
        - {$ref: '#/components/tags/stable'}
        payload: {$ref: ./events.schema.json#/definitions/message.resent}
        bindings:
          kafka:
            key: {type: string, description: The subject.}
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy: [delete]
          retention.ms: -1
operations:
  send-requests:
    action: send
    channel: {$ref: '#/channels/requests'}
  receive-requests:
    action: receive
    channel: {$ref: '#/channels/requests'}
    messages:
    - {$ref: '#/channels/requests/messages/rollout.requested'}
  send-slots:
    action: send
    channel: {$ref: '#/channels/slots'}
  receive-slots:
    action: receive
    channel: {$ref: '#/channels/slots'}
    messages:
    - {$ref: '#/channels/slots/messages/cancel.requested'}
    - {$ref: '#/channels/slots/messages/run.paused'}
    - {$ref: '#/channels/slots/messages/run.resumed'}
    - {$ref: '#/channels/slots/messages/quota.set'}
  send-rollouts:
    action: send
    channel: {$ref: '#/channels/rollouts'}
  send-hosts:
    action: send
    channel: {$ref: '#/channels/hosts'}
  send-results:
    action: send
    channel: {$ref: '#/channels/results'}
  send-control:
    action: send
    channel: {$ref: '#/channels/control'}
  receive-control:
    action: receive
    channel: {$ref: '#/channels/control'}
    messages:
    - {$ref: '#/channels/control/messages/weights.updated'}
    - {$ref: '#/channels/control/messages/rate.set'}
  send-instances:
    action: send
    channel: {$ref: '#/channels/instances'}
  send-rates:
    action: send
    channel: {$ref: '#/channels/rates'}
  send-calls:
    action: send
    channel: {$ref: '#/channels/calls'}
  send-heartbeats:
    action: send
    channel: {$ref: '#/channels/heartbeats'}
  send-dead-letters:
    action: send
    channel: {$ref: '#/channels/dead-letters'}
components:
  tags:
    stable: {name: stable, description: 'Later releases keep it, and may add fields.'}
    internal: {name: internal, description: Any release may change it.}
