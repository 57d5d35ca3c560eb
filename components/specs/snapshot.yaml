# PIPELINE DEFINITION
# Name: snapshot
# Description: Check the recipe and the cluster, list the data, and work out what is left to prepare.
#              The output named Output lists prepare's parts: kfp.local can loop over no output with another name.
# Inputs:
#    data: str
#    gpus_per_node: int [Default: 1.0]
#    max_parts: int [Default: 0.0]
#    name: str [Default: '']
#    nodes: int [Default: 1.0]
#    overrides: str [Default: '']
#    recipe: str [Default: 'classify']
#    workspace: str [Default: '']
# Outputs:
#    Output: list
#    recipe: str
#    snapshot: str
components:
  comp-snapshot:
    executorLabel: exec-snapshot
    inputDefinitions:
      parameters:
        data:
          description: The folder of labelled files.
          parameterType: STRING
        gpus_per_node:
          defaultValue: 1.0
          description: Likewise.
          isOptional: true
          parameterType: NUMBER_INTEGER
        max_parts:
          defaultValue: 0.0
          description: 'The most parts that prepare is split into. 0: the chart''s,
            or else one.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        name:
          defaultValue: ''
          description: 'The registered model''s name. Empty: the recipe''s.'
          isOptional: true
          parameterType: STRING
        nodes:
          defaultValue: 1.0
          description: As train will get it, so that its job can be checked.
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
          description: 'Where results are kept. Empty: the chart''s, or the step''s
            KFVISION_WORKSPACE.'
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
deploymentSpec:
  executors:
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
          \ *\n\ndef snapshot(\n    data: str,\n    recipe: str = \"classify\",\n\
          \    workspace: str = \"\",\n    name: str = \"\",\n    overrides: str =\
          \ \"\",\n    max_parts: int = 0,\n    nodes: int = 1,\n    gpus_per_node:\
          \ int = 1,\n) -> NamedTuple(\"Outputs\", [(\"snapshot\", str), (\"recipe\"\
          , str), (\"Output\", list)]):  # type: ignore[valid-type]\n    \"\"\"Check\
          \ the recipe and the cluster, list the data, and work out what is left to\
          \ prepare.\n\n    The output named Output lists prepare's parts: kfp.local\
          \ can loop over no output with another name.\n\n    Args:\n        data:\
          \ The folder of labelled files.\n        recipe: A built-in recipe's name,\
          \ or a YAML file.\n        workspace: Where results are kept. Empty: the\
          \ chart's, or the step's KFVISION_WORKSPACE.\n        name: The registered\
          \ model's name. Empty: the recipe's.\n        overrides: Items such as train.epochs=3,\
          \ separated by spaces.\n        max_parts: The most parts that prepare is\
          \ split into. 0: the chart's, or else one.\n        nodes: As train will\
          \ get it, so that its job can be checked.\n        gpus_per_node: Likewise.\n\
          \    \"\"\"\n    from kfvision_pipelines import runtime\n\n    return runtime.snapshot(\n\
          \        data=data,\n        recipe=recipe,\n        workspace=workspace,\n\
          \        name=name,\n        overrides=overrides,\n        max_parts=max_parts,\n\
          \        nodes=nodes,\n        gpus_per_node=gpus_per_node,\n    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: snapshot
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: snapshot
        recipe:
          valueFromParameter:
            outputParameterKey: recipe
            producerSubtask: snapshot
        snapshot:
          valueFromParameter:
            outputParameterKey: snapshot
            producerSubtask: snapshot
    tasks:
      snapshot:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-snapshot
        inputs:
          parameters:
            data:
              componentInputParameter: data
            gpus_per_node:
              componentInputParameter: gpus_per_node
            max_parts:
              componentInputParameter: max_parts
            name:
              componentInputParameter: name
            nodes:
              componentInputParameter: nodes
            overrides:
              componentInputParameter: overrides
            recipe:
              componentInputParameter: recipe
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: snapshot
  inputDefinitions:
    parameters:
      data:
        description: The folder of labelled files.
        parameterType: STRING
      gpus_per_node:
        defaultValue: 1.0
        description: Likewise.
        isOptional: true
        parameterType: NUMBER_INTEGER
      max_parts:
        defaultValue: 0.0
        description: 'The most parts that prepare is split into. 0: the chart''s,
          or else one.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      name:
        defaultValue: ''
        description: 'The registered model''s name. Empty: the recipe''s.'
        isOptional: true
        parameterType: STRING
      nodes:
        defaultValue: 1.0
        description: As train will get it, so that its job can be checked.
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
        description: 'Where results are kept. Empty: the chart''s, or the step''s
          KFVISION_WORKSPACE.'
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
