# PIPELINE DEFINITION
# Name: compare
# Description: Compare two models' metrics and recipes, and give the comparison's outcome.
# Inputs:
#    data: str [Default: '']
#    first: str
#    overrides: str [Default: '']
#    second: str
#    workspace: str [Default: '']
# Outputs:
#    Output: str
#    result: system.Artifact
components:
  comp-compare:
    executorLabel: exec-compare
    inputDefinitions:
      parameters:
        data:
          defaultValue: ''
          description: 'Labelled files to score both on. Empty: the test split of
            the later model''s dataset.'
          isOptional: true
          parameterType: STRING
        first:
          description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's
            folder.
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: The gate's keys for the comparison, and those that say how
            to read the data, separated by spaces.
          isOptional: true
          parameterType: STRING
        second:
          description: Likewise.
          parameterType: STRING
        workspace:
          defaultValue: ''
          description: 'Where results are kept. Empty: the chart''s, or the step''s
            KFVISION_WORKSPACE.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        result:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-compare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - compare
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef compare(\n    first: str, second: str, result: dsl.Output[dsl.Artifact],\
          \ data: str = \"\", workspace: str = \"\", overrides: str = \"\"\n) -> str:\n\
          \    \"\"\"Compare two models' metrics and recipes, and give the comparison's\
          \ outcome.\n\n    Args:\n        first: models:/NAME@champion, models:/NAME/VERSION,\
          \ or a bundle's folder.\n        second: Likewise.\n        data: Labelled\
          \ files to score both on. Empty: the test split of the later model's dataset.\n\
          \        workspace: Where results are kept. Empty: the chart's, or the step's\
          \ KFVISION_WORKSPACE.\n        overrides: The gate's keys for the comparison,\
          \ and those that say how to read the data, separated by spaces.\n    \"\"\
          \"\n    from kfvision_pipelines import runtime\n\n    return runtime.compare(\n\
          \        first=first, second=second, result=result, data=data, workspace=workspace,\
          \ overrides=overrides\n    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: compare
root:
  dag:
    outputs:
      artifacts:
        result:
          artifactSelectors:
          - outputArtifactKey: result
            producerSubtask: compare
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: compare
    tasks:
      compare:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-compare
        inputs:
          parameters:
            data:
              componentInputParameter: data
            first:
              componentInputParameter: first
            overrides:
              componentInputParameter: overrides
            second:
              componentInputParameter: second
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: compare
  inputDefinitions:
    parameters:
      data:
        defaultValue: ''
        description: 'Labelled files to score both on. Empty: the test split of the
          later model''s dataset.'
        isOptional: true
        parameterType: STRING
      first:
        description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        parameterType: STRING
      overrides:
        defaultValue: ''
        description: The gate's keys for the comparison, and those that say how to
          read the data, separated by spaces.
        isOptional: true
        parameterType: STRING
      second:
        description: Likewise.
        parameterType: STRING
      workspace:
        defaultValue: ''
        description: 'Where results are kept. Empty: the chart''s, or the step''s
          KFVISION_WORKSPACE.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      result:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
