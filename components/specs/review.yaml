# PIPELINE DEFINITION
# Name: review
# Description: Find the labels that are probably wrong.
# Inputs:
#    count: int [Default: 0.0]
#    data: str
#    model: str
#    overrides: str [Default: '']
#    workspace: str [Default: '']
# Outputs:
#    page: system.HTML
#    result: system.Artifact
components:
  comp-review:
    executorLabel: exec-review
    inputDefinitions:
      parameters:
        count:
          defaultValue: 0.0
          description: 'How many suspects to list. 0: as many as the command lists
            without --count.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        data:
          description: The labelled files.
          parameterType: STRING
        model:
          description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's
            folder.
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: The keys that say how to read the data, separated by spaces.
          isOptional: true
          parameterType: STRING
        workspace:
          defaultValue: ''
          description: 'Where results are kept. Empty: the chart''s, or the step''s
            KFVISION_WORKSPACE.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        page:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        result:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-review:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - review
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef review(\n    model: str,\n    data: str,\n    page: dsl.Output[dsl.HTML],\n\
          \    result: dsl.Output[dsl.Artifact],\n    count: int = 0,\n    workspace:\
          \ str = \"\",\n    overrides: str = \"\",\n) -> None:\n    \"\"\"Find the\
          \ labels that are probably wrong.\n\n    Args:\n        model: models:/NAME@champion,\
          \ models:/NAME/VERSION, or a bundle's folder.\n        data: The labelled\
          \ files.\n        count: How many suspects to list. 0: as many as the command\
          \ lists without --count.\n        workspace: Where results are kept. Empty:\
          \ the chart's, or the step's KFVISION_WORKSPACE.\n        overrides: The\
          \ keys that say how to read the data, separated by spaces.\n    \"\"\"\n\
          \    from kfvision_pipelines import runtime\n\n    runtime.review(\n   \
          \     model=model, data=data, page=page, result=result, count=count, workspace=workspace,\
          \ overrides=overrides\n    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: review
root:
  dag:
    outputs:
      artifacts:
        page:
          artifactSelectors:
          - outputArtifactKey: page
            producerSubtask: review
        result:
          artifactSelectors:
          - outputArtifactKey: result
            producerSubtask: review
    tasks:
      review:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-review
        inputs:
          parameters:
            count:
              componentInputParameter: count
            data:
              componentInputParameter: data
            model:
              componentInputParameter: model
            overrides:
              componentInputParameter: overrides
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: review
  inputDefinitions:
    parameters:
      count:
        defaultValue: 0.0
        description: 'How many suspects to list. 0: as many as the command lists without
          --count.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      data:
        description: The labelled files.
        parameterType: STRING
      model:
        description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        parameterType: STRING
      overrides:
        defaultValue: ''
        description: The keys that say how to read the data, separated by spaces.
        isOptional: true
        parameterType: STRING
      workspace:
        defaultValue: ''
        description: 'Where results are kept. Empty: the chart''s, or the step''s
          KFVISION_WORKSPACE.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      page:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
      result:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
