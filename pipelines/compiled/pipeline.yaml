# PIPELINE DEFINITION
# Name: kfvision
# Description: Turn a folder of labelled images into a registered, servable model.
# Inputs:
#    data: str
#    gpus_per_node: int [Default: 1.0]
#    name: str [Default: '']
#    nodes: int [Default: 1.0]
#    overrides: str [Default: '']
#    recipe: str [Default: 'classify']
#    workspace: str [Default: '']
components:
  comp-commit:
    executorLabel: exec-commit
    inputDefinitions:
      parameters:
        snapshot:
          description: The output of snapshot.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      parameters:
        dataset:
          description: The output of commit.
          parameterType: STRING
        model:
          description: The output of train, or models:/NAME@champion.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-for-loop-1:
    dag:
      tasks:
        prepare:
          cachingOptions: {}
          componentRef:
            name: comp-prepare
          inputs:
            parameters:
              part:
                componentInputParameter: pipelinechannel--snapshot-Output-loop-item
          taskInfo:
            name: prepare
    inputDefinitions:
      parameters:
        pipelinechannel--snapshot-Output:
          parameterType: LIST
        pipelinechannel--snapshot-Output-loop-item:
          parameterType: STRING
  comp-gate:
    executorLabel: exec-gate
    inputDefinitions:
      parameters:
        dataset:
          description: The output of commit.
          parameterType: STRING
        model:
          description: The output of train.
          parameterType: STRING
        recipe:
          description: The output of snapshot, or any recipe. It gives the model's
            name and gate.policy.
          parameterType: STRING
        scores:
          description: The output of evaluate.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-prepare:
    executorLabel: exec-prepare
    inputDefinitions:
      parameters:
        part:
          description: One item of snapshot's Output.
          parameterType: STRING
  comp-register:
    executorLabel: exec-register
    inputDefinitions:
      parameters:
        snapshot:
          defaultValue: ''
          description: The output of snapshot, which adds the audit of the data to
            the report.
          isOptional: true
          parameterType: STRING
        verdict:
          description: The output of gate.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-snapshot:
    executorLabel: exec-snapshot
    inputDefinitions:
      parameters:
        data:
          description: The folder of labelled files.
          parameterType: STRING
        max_parts:
          defaultValue: 1.0
          description: The most parts that prepare is split into.
          isOptional: true
          parameterType: NUMBER_INTEGER
        name:
          defaultValue: ''
          description: 'The registered model''s name. Empty: the recipe''s.'
          isOptional: true
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: Items such as train.epochs=3, separated by spaces.
          isOptional: true
          parameterType: STRING
        recipe:
          defaultValue: classify
          description: A built-in recipe's name, or a YAML file.
          isOptional: true
          parameterType: STRING
        workspace:
          defaultValue: ''
          description: 'Where results are kept. Empty: the step''s KFVISION_WORKSPACE.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: LIST
        recipe:
          parameterType: STRING
        snapshot:
          parameterType: STRING
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      parameters:
        dataset:
          description: The output of commit.
          parameterType: STRING
        gpus_per_node:
          defaultValue: 1.0
          description: 'Workers on each node, one for each GPU. 0: one worker on the
            CPU.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        nodes:
          defaultValue: 1.0
          description: How many nodes' workers to start.
          isOptional: true
          parameterType: NUMBER_INTEGER
        recipe:
          description: The output of snapshot, or any recipe.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-commit:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - commit
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef commit(snapshot: str) -> str:\n    \"\"\"Write the manifest once\
          \ every part is prepared, and give the dataset.\n\n    Args:\n        snapshot:\
          \ The output of snapshot.\n    \"\"\"\n    from kfvision_pipelines import\
          \ runtime\n\n    with runtime.step():\n        from kfvision.steps.commit\
          \ import commit\n\n        return runtime.hand_on(commit(snapshot))\n\n"
        image: kfvision:0.1.0
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(model: str, dataset: str) -> str:\n    \"\"\"Score a\
          \ model on each sample of the test split, and give the scores.\n\n    Args:\n\
          \        model: The output of train, or models:/NAME@champion.\n       \
          \ dataset: The output of commit.\n    \"\"\"\n    from kfvision_pipelines\
          \ import runtime\n\n    with runtime.step():\n        from kfvision.steps.evaluate\
          \ import evaluate\n\n        return runtime.hand_on(evaluate(model, dataset))\n\
          \n"
        image: kfvision:0.1.0
    exec-gate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - gate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef gate(recipe: str, model: str, dataset: str, scores: str) -> str:\n\
          \    \"\"\"Compare a model with the champion, and give the verdict.\n\n\
          \    Args:\n        recipe: The output of snapshot, or any recipe. It gives\
          \ the model's name and gate.policy.\n        model: The output of train.\n\
          \        dataset: The output of commit.\n        scores: The output of evaluate.\n\
          \    \"\"\"\n    from kfvision_pipelines import runtime\n\n    with runtime.step():\n\
          \        from kfvision.steps.gate import gate\n\n        return runtime.hand_on(gate(runtime.task_of(recipe).recipe,\
          \ model, dataset, scores))\n\n"
        image: kfvision:0.1.0
    exec-prepare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef prepare(part: str) -> None:\n    \"\"\"Decode one part of a snapshot's\
          \ new files into shards.\n\n    Args:\n        part: One item of snapshot's\
          \ Output.\n    \"\"\"\n    from kfvision_pipelines import runtime\n\n  \
          \  with runtime.step():\n        from kfvision.steps.prepare import prepare\n\
          \n        prepare(part)\n\n"
        image: kfvision:0.1.0
    exec-register:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - register
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef register(verdict: str, snapshot: str = \"\") -> str:\n    \"\"\
          \"Register the model, move the alias if the verdict says so, and give models:/NAME/VERSION.\n\
          \n    Args:\n        verdict: The output of gate.\n        snapshot: The\
          \ output of snapshot, which adds the audit of the data to the report.\n\
          \    \"\"\"\n    from kfvision_pipelines import runtime\n\n    with runtime.step():\n\
          \        from kfvision.steps.register import register\n\n        return\
          \ runtime.hand_on(register(verdict, snapshot))\n\n"
        image: kfvision:0.1.0
    exec-snapshot:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - snapshot
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef snapshot(\n    data: str, recipe: str = \"classify\", workspace:\
          \ str = \"\", name: str = \"\", overrides: str = \"\", max_parts: int =\
          \ 1\n) -> NamedTuple(\"Outputs\", [(\"snapshot\", str), (\"recipe\", str),\
          \ (\"Output\", list)]):  # type: ignore[valid-type]\n    \"\"\"Check the\
          \ recipe, list the data, and work out what is left to prepare.\n\n    The\
          \ output named Output lists prepare's parts: kfp.local can loop over no\
          \ output with another name.\n\n    Args:\n        data: The folder of labelled\
          \ files.\n        recipe: A built-in recipe's name, or a YAML file.\n  \
          \      workspace: Where results are kept. Empty: the step's KFVISION_WORKSPACE.\n\
          \        name: The registered model's name. Empty: the recipe's.\n     \
          \   overrides: Items such as train.epochs=3, separated by spaces.\n    \
          \    max_parts: The most parts that prepare is split into.\n    \"\"\"\n\
          \    from kfvision_pipelines import runtime\n\n    with runtime.step():\n\
          \        from kfvision.steps.snapshot import snapshot\n\n        result\
          \ = snapshot(runtime.task_of(recipe, overrides, name), data, runtime.workspace_of(workspace),\
          \ max_parts)\n        parts = [runtime.as_parameter(part) for part in result.parts]\n\
          \        return runtime.as_parameter(result.uri), runtime.as_parameter(result.recipe_uri),\
          \ parts\n\n"
        image: kfvision:0.1.0
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(recipe: str, dataset: str, nodes: int = 1, gpus_per_node:\
          \ int = 1) -> str:\n    \"\"\"Train, resume, or find the training finished,\
          \ and give its bundle.\n\n    Args:\n        recipe: The output of snapshot,\
          \ or any recipe.\n        dataset: The output of commit.\n        nodes:\
          \ How many nodes' workers to start.\n        gpus_per_node: Workers on each\
          \ node, one for each GPU. 0: one worker on the CPU.\n    \"\"\"\n    from\
          \ kfvision_pipelines import runtime\n\n    with runtime.step():\n      \
          \  from kfvision.steps.train import train\n\n        return runtime.hand_on(train(runtime.task_of(recipe),\
          \ dataset, int(nodes), int(gpus_per_node)))\n\n"
        image: kfvision:0.1.0
pipelineInfo:
  description: Turn a folder of labelled images into a registered, servable model.
  name: kfvision
root:
  dag:
    tasks:
      commit:
        cachingOptions: {}
        componentRef:
          name: comp-commit
        dependentTasks:
        - for-loop-1
        - snapshot
        inputs:
          parameters:
            snapshot:
              taskOutputParameter:
                outputParameterKey: snapshot
                producerTask: snapshot
        taskInfo:
          name: commit
      evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - commit
        - train
        inputs:
          parameters:
            dataset:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: commit
            model:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: train
        taskInfo:
          name: evaluate
      for-loop-1:
        componentRef:
          name: comp-for-loop-1
        dependentTasks:
        - snapshot
        inputs:
          parameters:
            pipelinechannel--snapshot-Output:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: snapshot
        parameterIterator:
          itemInput: pipelinechannel--snapshot-Output-loop-item
          items:
            inputParameter: pipelinechannel--snapshot-Output
        taskInfo:
          name: for-loop-1
      gate:
        cachingOptions: {}
        componentRef:
          name: comp-gate
        dependentTasks:
        - commit
        - evaluate
        - snapshot
        - train
        inputs:
          parameters:
            dataset:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: commit
            model:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: train
            recipe:
              taskOutputParameter:
                outputParameterKey: recipe
                producerTask: snapshot
            scores:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: evaluate
        taskInfo:
          name: gate
      register:
        cachingOptions: {}
        componentRef:
          name: comp-register
        dependentTasks:
        - gate
        - snapshot
        inputs:
          parameters:
            snapshot:
              taskOutputParameter:
                outputParameterKey: snapshot
                producerTask: snapshot
            verdict:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: gate
        taskInfo:
          name: register
      snapshot:
        cachingOptions: {}
        componentRef:
          name: comp-snapshot
        inputs:
          parameters:
            data:
              componentInputParameter: data
            name:
              componentInputParameter: name
            overrides:
              componentInputParameter: overrides
            recipe:
              componentInputParameter: recipe
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: snapshot
      train:
        cachingOptions: {}
        componentRef:
          name: comp-train
        dependentTasks:
        - commit
        - snapshot
        inputs:
          parameters:
            dataset:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: commit
            gpus_per_node:
              componentInputParameter: gpus_per_node
            nodes:
              componentInputParameter: nodes
            recipe:
              taskOutputParameter:
                outputParameterKey: recipe
                producerTask: snapshot
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      data:
        description: The folder of labelled files.
        parameterType: STRING
      gpus_per_node:
        defaultValue: 1.0
        description: 'Workers on each node, one for each GPU. 0: one worker on the
          CPU.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      name:
        defaultValue: ''
        description: 'The registered model''s name. Empty: the recipe''s.'
        isOptional: true
        parameterType: STRING
      nodes:
        defaultValue: 1.0
        description: How many nodes' workers to start.
        isOptional: true
        parameterType: NUMBER_INTEGER
      overrides:
        defaultValue: ''
        description: Items such as train.epochs=3, separated by spaces.
        isOptional: true
        parameterType: STRING
      recipe:
        defaultValue: classify
        description: A built-in recipe's name, or a YAML file.
        isOptional: true
        parameterType: STRING
      workspace:
        defaultValue: ''
        description: 'Where results are kept. Empty: the steps'' KFVISION_WORKSPACE.'
        isOptional: true
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
