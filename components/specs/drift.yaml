# PIPELINE DEFINITION
# Name: drift
# Description: Tell whether new files have drifted from those that a model was made from.
# Inputs:
#    data: str
#    level: float [Default: 0.05]
#    model: str
#    overrides: str [Default: '']
#    workspace: str [Default: '']
# Outputs:
#    Output: bool
#    metrics: system.Metrics
#    page: system.HTML
#    result: system.Artifact
components:
  comp-drift:
    executorLabel: exec-drift
    inputDefinitions:
      parameters:
        data:
          description: A folder, archive or bucket of files. {date}, {yesterday} and
            {time} are filled in.
          parameterType: STRING
        level:
          defaultValue: 0.05
          description: The rate of false alarms.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        model:
          description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's
            folder.
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: data.max_bad and data.exclude, separated by spaces.
          isOptional: true
          parameterType: STRING
        workspace:
          defaultValue: ''
          description: 'Where predictions are kept. Empty: the chart''s, or the step''s
            KFVISION_WORKSPACE.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        page:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        result:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: BOOLEAN
deploymentSpec:
  executors:
    exec-drift:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - drift
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef drift(\n    model: str,\n    data: str,\n    metrics: dsl.Output[dsl.Metrics],\n\
          \    page: dsl.Output[dsl.HTML],\n    result: dsl.Output[dsl.Artifact],\n\
          \    level: float = 0.05,\n    workspace: str = \"\",\n    overrides: str\
          \ = \"\",\n) -> bool:\n    \"\"\"Tell whether new files have drifted from\
          \ those that a model was made from.\n\n    Args:\n        model: models:/NAME@champion,\
          \ models:/NAME/VERSION, or a bundle's folder.\n        data: A folder, archive\
          \ or bucket of files. {date}, {yesterday} and {time} are filled in.\n  \
          \      level: The rate of false alarms.\n        workspace: Where predictions\
          \ are kept. Empty: the chart's, or the step's KFVISION_WORKSPACE.\n    \
          \    overrides: data.max_bad and data.exclude, separated by spaces.\n  \
          \  \"\"\"\n    from kfvision_pipelines import runtime\n\n    return runtime.drift(\n\
          \        model=model,\n        data=data,\n        metrics=metrics,\n  \
          \      page=page,\n        result=result,\n        level=level,\n      \
          \  workspace=workspace,\n        overrides=overrides,\n    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: drift
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: drift
        page:
          artifactSelectors:
          - outputArtifactKey: page
            producerSubtask: drift
        result:
          artifactSelectors:
          - outputArtifactKey: result
            producerSubtask: drift
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: drift
    tasks:
      drift:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-drift
        inputs:
          parameters:
            data:
              componentInputParameter: data
            level:
              componentInputParameter: level
            model:
              componentInputParameter: model
            overrides:
              componentInputParameter: overrides
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: drift
  inputDefinitions:
    parameters:
      data:
        description: A folder, archive or bucket of files. {date}, {yesterday} and
          {time} are filled in.
        parameterType: STRING
      level:
        defaultValue: 0.05
        description: The rate of false alarms.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      model:
        description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        parameterType: STRING
      overrides:
        defaultValue: ''
        description: data.max_bad and data.exclude, separated by spaces.
        isOptional: true
        parameterType: STRING
      workspace:
        defaultValue: ''
        description: 'Where predictions are kept. Empty: the chart''s, or the step''s
          KFVISION_WORKSPACE.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      page:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
      result:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: BOOLEAN
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
