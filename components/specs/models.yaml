# PIPELINE DEFINITION
# Name: models
# Description: List the registered models, or the versions of one, with their metrics and verdicts.
# Inputs:
#    name: str [Default: '']
#    workspace: str [Default: '']
# Outputs:
#    result: system.Artifact
components:
  comp-models:
    executorLabel: exec-models
    inputDefinitions:
      parameters:
        name:
          defaultValue: ''
          description: 'A registered model''s name. Empty: all models.'
          isOptional: true
          parameterType: STRING
        workspace:
          defaultValue: ''
          description: 'It has the registry if there is no server. Empty: the chart''s,
            or the step''s KFVISION_WORKSPACE.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        result:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-models:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - models
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef models(result: dsl.Output[dsl.Artifact], name: str = \"\", workspace:\
          \ str = \"\") -> None:\n    \"\"\"List the registered models, or the versions\
          \ of one, with their metrics and verdicts.\n\n    Args:\n        name: A\
          \ registered model's name. Empty: all models.\n        workspace: It has\
          \ the registry if there is no server. Empty: the chart's, or the step's\
          \ KFVISION_WORKSPACE.\n    \"\"\"\n    from kfvision_pipelines import runtime\n\
          \n    runtime.models(result=result, name=name, workspace=workspace)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: models
root:
  dag:
    outputs:
      artifacts:
        result:
          artifactSelectors:
          - outputArtifactKey: result
            producerSubtask: models
    tasks:
      models:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-models
        inputs:
          parameters:
            name:
              componentInputParameter: name
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: models
  inputDefinitions:
    parameters:
      name:
        defaultValue: ''
        description: 'A registered model''s name. Empty: all models.'
        isOptional: true
        parameterType: STRING
      workspace:
        defaultValue: ''
        description: 'It has the registry if there is no server. Empty: the chart''s,
          or the step''s KFVISION_WORKSPACE.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      result:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
