# PIPELINE DEFINITION
# Name: plan-prediction
# Description: Check a prediction's inputs, fix the model's version, and split the files that are new to it into parts.
#              The output named Output lists the parts: kfp.local can loop over no output with another name.
# Inputs:
#    boxes: str [Default: '']
#    data: str
#    detector: str [Default: '']
#    drift_level: float [Default: 0.05]
#    gpus_per_part: int [Default: 1.0]
#    if_exists: str [Default: 'fail']
#    model: str
#    output: str
#    overrides: str [Default: '']
#    parts: int [Default: 0.0]
#    workspace: str [Default: '']
# Outputs:
#    Output: list
#    model: str
#    plan: str
components:
  comp-plan-prediction:
    executorLabel: exec-plan-prediction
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
        drift_level:
          defaultValue: 0.05
          description: 'The rate of false alarms, for check_drift. 0: no check.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        gpus_per_part:
          defaultValue: 1.0
          description: 1 or 0. Only the chart's own pipeline acts on it.
          isOptional: true
          parameterType: NUMBER_INTEGER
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
        parts:
          defaultValue: 0.0
          description: 'How many parts. 0: as many as the chart gives to the new files,
            or else one.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        workspace:
          defaultValue: ''
          description: 'Where predictions are kept. Empty: the chart''s, or the step''s
            KFVISION_WORKSPACE.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: LIST
        model:
          parameterType: STRING
        plan:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-plan-prediction:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - plan_prediction
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef plan_prediction(\n    model: str,\n    data: str,\n    output:\
          \ str,\n    if_exists: str = \"fail\",\n    workspace: str = \"\",\n   \
          \ overrides: str = \"\",\n    boxes: str = \"\",\n    detector: str = \"\
          \",\n    drift_level: float = 0.05,\n    parts: int = 0,\n    gpus_per_part:\
          \ int = 1,\n) -> NamedTuple(\"Outputs\", [(\"plan\", str), (\"model\", str),\
          \ (\"Output\", list)]):  # type: ignore[valid-type]\n    \"\"\"Check a prediction's\
          \ inputs, fix the model's version, and split the files that are new to it\
          \ into parts.\n\n    The output named Output lists the parts: kfp.local\
          \ can loop over no output with another name.\n\n    Args:\n        model:\
          \ models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.\n \
          \       data: A folder, archive or bucket of files. {date}, {yesterday}\
          \ and {time} are filled in.\n        output: A .parquet, .csv or .jsonl\
          \ file, or a folder that ends in /. It may have the same words as data.\n\
          \        if_exists: fail or replace, for a table that is there already.\n\
          \        workspace: Where predictions are kept. Empty: the chart's, or the\
          \ step's KFVISION_WORKSPACE.\n        overrides: data.max_bad and data.exclude,\
          \ separated by spaces.\n        boxes: For keypoints: a JSON file with each\
          \ image's boxes.\n        detector: For keypoints: a model that finds the\
          \ boxes.\n        drift_level: The rate of false alarms, for check_drift.\
          \ 0: no check.\n        parts: How many parts. 0: as many as the chart gives\
          \ to the new files, or else one.\n        gpus_per_part: 1 or 0. Only the\
          \ chart's own pipeline acts on it.\n    \"\"\"\n    from kfvision_pipelines\
          \ import runtime\n\n    return runtime.plan_prediction(\n        model=model,\n\
          \        data=data,\n        output=output,\n        if_exists=if_exists,\n\
          \        workspace=workspace,\n        overrides=overrides,\n        boxes=boxes,\n\
          \        detector=detector,\n        drift_level=drift_level,\n        parts=parts,\n\
          \        gpus_per_part=gpus_per_part,\n    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: plan-prediction
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: plan-prediction
        model:
          valueFromParameter:
            outputParameterKey: model
            producerSubtask: plan-prediction
        plan:
          valueFromParameter:
            outputParameterKey: plan
            producerSubtask: plan-prediction
    tasks:
      plan-prediction:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-plan-prediction
        inputs:
          parameters:
            boxes:
              componentInputParameter: boxes
            data:
              componentInputParameter: data
            detector:
              componentInputParameter: detector
            drift_level:
              componentInputParameter: drift_level
            gpus_per_part:
              componentInputParameter: gpus_per_part
            if_exists:
              componentInputParameter: if_exists
            model:
              componentInputParameter: model
            output:
              componentInputParameter: output
            overrides:
              componentInputParameter: overrides
            parts:
              componentInputParameter: parts
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: plan-prediction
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
      drift_level:
        defaultValue: 0.05
        description: 'The rate of false alarms, for check_drift. 0: no check.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      gpus_per_part:
        defaultValue: 1.0
        description: 1 or 0. Only the chart's own pipeline acts on it.
        isOptional: true
        parameterType: NUMBER_INTEGER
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
      parts:
        defaultValue: 0.0
        description: 'How many parts. 0: as many as the chart gives to the new files,
          or else one.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      workspace:
        defaultValue: ''
        description: 'Where predictions are kept. Empty: the chart''s, or the step''s
          KFVISION_WORKSPACE.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: LIST
      model:
        parameterType: STRING
      plan:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
