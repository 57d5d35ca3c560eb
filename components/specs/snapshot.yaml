# PIPELINE DEFINITION
# Name: snapshot
# Description: Check the recipe, list the data, and work out what is left to prepare.
#              The output named Output lists prepare's parts: kfp.local can loop over no output with another name.
# Inputs:
#    data: str
#    max_parts: int [Default: 1.0]
#    name: str [Default: '']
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
            max_parts:
              componentInputParameter: max_parts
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
