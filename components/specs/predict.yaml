# PIPELINE DEFINITION
# Name: predict
# Description: Predict a folder, archive or bucket to a table, all in this one step, and give the table's address.
# Inputs:
#    boxes: str [Default: '']
#    data: str
#    detector: str [Default: '']
#    if_exists: str [Default: 'fail']
#    model: str
#    output: str
#    overrides: str [Default: '']
#    workspace: str [Default: '']
# Outputs:
#    Output: str
#    counts: system.Metrics
components:
  comp-predict:
    executorLabel: exec-predict
    inputDefinitions:
      parameters:
        boxes:
          defaultValue: ''
          description: 'For keypoints: a JSON file with each image''s boxes.'
          isOptional: true
          parameterType: STRING
        data:
          description: A folder, archive or bucket of files. {date}, {yesterday} and
            {time} are filled in.
          parameterType: STRING
        detector:
          defaultValue: ''
          description: 'For keypoints: a model that finds the boxes.'
          isOptional: true
          parameterType: STRING
        if_exists:
          defaultValue: fail
          description: fail or replace, for a table that is there already.
          isOptional: true
          parameterType: STRING
        model:
          description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's
            folder.
          parameterType: STRING
        output:
          description: A .parquet, .csv or .jsonl file, or a folder that ends in /.
            It may have the same words as data.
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
        counts:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-predict:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - predict
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef predict(\n    model: str,\n    data: str,\n    output: str,\n\
          \    counts: dsl.Output[dsl.Metrics],\n    if_exists: str = \"fail\",\n\
          \    workspace: str = \"\",\n    overrides: str = \"\",\n    boxes: str\
          \ = \"\",\n    detector: str = \"\",\n) -> str:\n    \"\"\"Predict a folder,\
          \ archive or bucket to a table, all in this one step, and give the table's\
          \ address.\n\n    Args:\n        model: models:/NAME@champion, models:/NAME/VERSION,\
          \ or a bundle's folder.\n        data: A folder, archive or bucket of files.\
          \ {date}, {yesterday} and {time} are filled in.\n        output: A .parquet,\
          \ .csv or .jsonl file, or a folder that ends in /. It may have the same\
          \ words as data.\n        if_exists: fail or replace, for a table that is\
          \ there already.\n        workspace: Where predictions are kept. Empty:\
          \ the chart's, or the step's KFVISION_WORKSPACE.\n        overrides: data.max_bad\
          \ and data.exclude, separated by spaces.\n        boxes: For keypoints:\
          \ a JSON file with each image's boxes.\n        detector: For keypoints:\
          \ a model that finds the boxes.\n    \"\"\"\n    from kfvision_pipelines\
          \ import runtime\n\n    return runtime.predict(\n        model=model,\n\
          \        data=data,\n        output=output,\n        counts=counts,\n  \
          \      if_exists=if_exists,\n        workspace=workspace,\n        overrides=overrides,\n\
          \        boxes=boxes,\n        detector=detector,\n    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: predict
root:
  dag:
    outputs:
      artifacts:
        counts:
          artifactSelectors:
          - outputArtifactKey: counts
            producerSubtask: predict
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: predict
    tasks:
      predict:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-predict
        inputs:
          parameters:
            boxes:
              componentInputParameter: boxes
            data:
              componentInputParameter: data
            detector:
              componentInputParameter: detector
            if_exists:
              componentInputParameter: if_exists
            model:
              componentInputParameter: model
            output:
              componentInputParameter: output
            overrides:
              componentInputParameter: overrides
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: predict
  inputDefinitions:
    parameters:
      boxes:
        defaultValue: ''
        description: 'For keypoints: a JSON file with each image''s boxes.'
        isOptional: true
        parameterType: STRING
      data:
        description: A folder, archive or bucket of files. {date}, {yesterday} and
          {time} are filled in.
        parameterType: STRING
      detector:
        defaultValue: ''
        description: 'For keypoints: a model that finds the boxes.'
        isOptional: true
        parameterType: STRING
      if_exists:
        defaultValue: fail
        description: fail or replace, for a table that is there already.
        isOptional: true
        parameterType: STRING
      model:
        description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        parameterType: STRING
      output:
        description: A .parquet, .csv or .jsonl file, or a folder that ends in /.
          It may have the same words as data.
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
      counts:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
